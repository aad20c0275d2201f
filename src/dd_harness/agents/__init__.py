"""Agents as the conductor knows them: their cards, their events, and how they are reached."""
