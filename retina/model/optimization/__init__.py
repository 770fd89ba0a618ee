"""Fast paths, which are applied from outside the plain modules and keep their `state_dict` keys."""
