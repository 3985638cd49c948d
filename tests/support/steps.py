"""Training steps that keep state on the device, for the tests that record and replay them."""

import torch

import qat
from qat import Spec
from support.models import VOCABULARY, llama

SPECS = {
    "running amax, shared by siblings": "nvfp4",
    "delayed amax": Spec.preset("fp8_pretrain", amax="delayed"),
    "stochastic rounding and a rotation": "nvfp4_pretrain",
}


def training_step(spec, device, **adamw):
    """A prepared model; the tensor that holds its batch; and a function that takes one step."""
    torch.manual_seed(0)
    model = qat.prepare(llama(attn_implementation="eager").to(device), spec)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True, **adamw)
    ids = torch.randint(VOCABULARY, (2, 16)).to(device)
    # Transformers passes a mask of four dimensions on as it is, and reads any other.
    mask = torch.full((2, 1, 16, 16), -1e9, device=device).triu(1)

    def step():
        optimizer.zero_grad()
        logits = model(ids, attention_mask=mask, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, ids, step


def losses_of(step, ids):
    """Three steps, each on a new batch and from a new seed."""
    losses = []
    for seed in (1, 2, 3):
        torch.manual_seed(seed)
        ids.copy_(torch.randint(VOCABULARY, ids.shape))
        losses.append(step().clone())
    return losses
