"""Unattended tuning, and telling a regression from timing noise."""
