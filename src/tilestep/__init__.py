"""tilestep"""
