"""`wolfling bench`: step times, memory and sparse inference, beside other libraries."""
