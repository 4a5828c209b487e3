"""Calls that join operators."""
