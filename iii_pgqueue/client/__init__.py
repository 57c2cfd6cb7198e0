"""The public API. Its names are imported from `iii_pgqueue` itself."""
