"""Finds the SPDX licences that free text names."""
