"""The ledger: entries, their chain, receipts, and the index derived from them."""
