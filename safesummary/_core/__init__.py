"""What every other part shares: options, tag names, the ledger and the guard."""
