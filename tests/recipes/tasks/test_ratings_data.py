"""The recommender and its CSV files."""

import json

import pytest
from safetensors.torch import load_file

from qat_recipes.cli import main
from qat_recipes.run.config import resolve
from qat_recipes.tasks.recommender import interactions
from qat_recipes.tasks.recommender.interactions import Interactions
from qat_recipes.tasks.registry import task_for

NOT_TEXT = {"seq_len": None, "model": None, "learning_rate": None}


@pytest.mark.parametrize(("label", "metric"), [("rating", "rmse"), ("click", "auroc")])
def test_the_recommender_learns_an_interaction(command, tmp_path, label, metric):
    pairs = [(user, item) for user in range(12) for item in range(12)]
    scale = 4 if label == "rating" else 1
    rows = [f"{user},{item},{(user + item) % 2 * scale},{item % 3}" for user, item in pairs]
    (tmp_path / "data.csv").write_text("\n".join([f"user,item,{label},price", *rows]))
    data = {
        "train": tmp_path / "data.csv",
        "eval": tmp_path / "data.csv",
        "dense": "[price]",
        "table_rows": 1024,
    }
    result = command(
        "train", recipe="recommender", **data, pretrain_steps=80, batch_size=48, **NOT_TEXT
    )
    assert result[metric]["qat"] < 0.8 if label == "rating" else result[metric]["qat"] > 0.99
    assert result["config"]["rules"]["tables"]["output"]["codec"] == "padded_fp8_rowwise"


def test_a_version_1_run_exports_with_the_index_that_it_took_for_a_feature(command, tmp_path):
    rows = [f"{i},{i % 5},{i % 3},{i % 4}" for i in range(32)]
    (data := tmp_path / "data.csv").write_text("\n".join(["index,user,item,rating", *rows]))
    then = {"features": "[index,item,user]", "table_rows": 64, "pretrain_steps": 2}
    command("train", recipe="recommender", train=data, eval=data, **then, **NOT_TEXT)
    for path in (tmp_path / "run/run.json", tmp_path / "run/result.json"):
        stored = json.loads(path.read_text())
        stored["config"]["features"] = None
        path.write_text(json.dumps(stored | {"format_version": 1}))
    out = tmp_path / "out"
    main(["export", "--run", str(tmp_path / "run"), "--out", str(out), "--format", "packed"])
    assert any("tables.2" in key for key in load_file(out / "packed.safetensors"))


CSV = "user,tags,rating,timestamp\nann,a|b,4.5,1\nbo,,3,2\n"


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CSV.replace("\n", "\r\n"),
        "\n" + CSV.replace("\n", "\n\n") + ",,,\n",
        CSV.replace(",", ";").replace("ann", "\uff41nn"),
        CSV.replace(",", "\t"),
        ' Rating , "User",TAGS\n4.50, ann ,"a | b"\n3,bo,',
        "sep=;\n" + CSV.replace(",", ";"),
        "Rating\nMade on 1 May, by Bo,,,\n,,,\n" + CSV,
        CSV.replace(",", ";").replace("4.5", "4,5"),
        CSV.replace(",", "::"),
        "Unnamed: 0,index,user,tags,rating\n0,7,ann,a|b,4.5\n1,8,bo,,3\n",
        CSV.replace("\nbo", "\nuser,tags,rating,timestamp\nbo"),
    ],
)
def test_csv_files_as_people_save_them(tmp_path, saved):
    digests = []
    for text in (CSV, saved):
        (tmp_path / "data.csv").write_bytes(text.encode())
        data = Interactions(str(tmp_path / "data.csv"), resolve({"recipe": "recommender"}))
        digests.append(data.digest)
    assert digests[0] == digests[1]
    batch = data.__getitems__([1, 0, 0])
    assert (batch["labels"].tolist(), batch["offsets 0"].tolist(), len(batch["ids 0"])) == (
        [3, 4.5, 4.5],
        [0, 0, 2],
        4,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("4.5", '"4,5"'), "line 2: rating must be a number.*'4,5'"),
        (CSV + "cy,a\n", "line 4: 2 cells under 4"),
        (CSV.replace("rating", "stars"), "give --label"),
        (CSV.splitlines()[0], "has no rows"),
        ("1::31::5::978\n1::32::3::979\n", "has no header: line 1 .* 4 columns, with '::'"),
        ("0\t1\t\tab\n1\t2\t3\tcd\n", "has no header: line 1"),
        ("Report\nuser,item,stars\n1,2,3\n", "give --label.* user, item, stars"),
        (
            "user;item;rating\na;b;1,200\n",
            "'1,200' .line 2, rating. may mark decimals or thousands",
        ),
        ("user;item;rating\na;b;1,5\na;c;1.200\n", "a comma in '1,5' .* a point in '1.200'"),
        (CSV.replace("bo", '"bo'), "line 3: bad quotes"),
    ],
)
def test_a_bad_csv_names_its_cause(tmp_path, text, message):
    (tmp_path / "data.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        Interactions(str(tmp_path / "data.csv"), resolve({"recipe": "recommender"}))


def test_an_id_saved_with_a_point_is_the_same_id(tmp_path):
    def ids(user):
        (tmp_path / "rows.csv").write_text(f"user,item,rating\n{user},a,4\n")
        config = resolve({"recipe": "recommender"})
        return Interactions(str(tmp_path / "rows.csv"), config).ids.tolist()

    assert ids("310.0") == ids("310.00") == ids("310") != ids("310.5")


def test_decimal_commas_hold_across_blocks_and_the_columns_are_described(tmp_path, monkeypatch):
    monkeypatch.setattr(interactions, "_BLOCK", 1)
    rows = "user;item;price;rating\n31,0;a;1,250;4\n31;b;\u22122,5;3\n"
    (tmp_path / "rows.csv").write_text(rows, "utf-8")
    settings = {"recipe": "recommender", "train": str(tmp_path / "rows.csv"), "dense": ["price"]}
    task = task_for(resolve(settings))
    data = task.training_data
    assert data.numbers.tolist() == [[4, 1.25], [3, -2.5]]
    assert data.ids[1] == data.ids[3]
    assert task.describe_data(data) == (
        "2 rows; label rating, from 3 to 4; features item, user; dense price"
    )


def test_a_clean_file_keeps_the_digest_that_runs_were_stored_under(tmp_path):
    (tmp_path / "data.csv").write_text(CSV)
    data = Interactions(str(tmp_path / "data.csv"), resolve({"recipe": "recommender"}))
    assert data.digest == "8474dc85cdbdad366a229cb9d70ef19a9d2b4c0eb7778e1c"
