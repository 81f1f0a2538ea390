"""Local and `gs://` files, tables, progress and notices."""
