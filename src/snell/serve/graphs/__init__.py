"""Any saved program as an endpoint: its upload, store, batching, tuning and protocol."""
