"""Every decision about a kernel, as one frozen value. Every refusal of a schedule arises here."""
