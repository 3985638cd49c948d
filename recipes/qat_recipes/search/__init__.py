"""`qat sensitivity` and `qat search`: which layers a cast harms, and a format for each."""
