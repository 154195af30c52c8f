"""Sharding rules, by which the single-device ops take DTensors. Importing this loads no DTensor."""
