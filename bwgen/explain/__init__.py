"""Why a kernel is as it is."""
