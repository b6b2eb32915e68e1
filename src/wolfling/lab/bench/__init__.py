"""`wolfling bench`: step times beside other libraries' and the machine's bandwidth."""
