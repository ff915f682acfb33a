"""Kernel generators. Each reads like the loop nest that it emits."""
