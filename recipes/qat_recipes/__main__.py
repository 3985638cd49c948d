from qat_recipes.cli import main

main()
