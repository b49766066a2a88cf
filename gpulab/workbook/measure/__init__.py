"""Time, memory, profiles and checks of any torch code, and the tables that report them."""
