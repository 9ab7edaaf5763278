"""Remote storage for a lake: S3 buckets and web servers. `store/storage.py` chooses among them."""
