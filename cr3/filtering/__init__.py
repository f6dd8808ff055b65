"""What filter_data.py needs besides the paper: its shards, its folder and its figure."""
