"""Devices, the mesh and shardings."""
