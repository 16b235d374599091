"""`python -m convops report`: all that we would like to know of a device, from one unattended run."""
