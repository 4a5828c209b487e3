"""Attention over tokens that are split across devices."""
