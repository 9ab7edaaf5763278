"""Job files: ingestion that runs unattended, in parts, and computes statistics as it goes."""
