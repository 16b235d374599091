from convops.family import Family

FAMILIES: tuple[Family, ...] = ()
