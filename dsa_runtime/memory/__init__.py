"""Byte layouts, sizing arithmetic and the ledger of lasting allocations."""
