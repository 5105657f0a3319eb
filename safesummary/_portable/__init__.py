"""Summaries as pure ops, for Sessions and SavedModels, which must run without Python."""
