"""Statistics on the decisions table: DataFrames in and out."""
