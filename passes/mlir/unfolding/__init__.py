"""Shows in upstream's ops what a schedule has decided, short of a register tile."""
