"""A DLRM-style recommender, and the CSV files that it trains on."""
