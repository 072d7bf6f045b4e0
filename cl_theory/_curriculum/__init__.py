"""Stages, curricula, and running one."""
