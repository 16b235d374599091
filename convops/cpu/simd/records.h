// The structs that Python fills. cpu/records.py generates them from NamedTuples: Threads, Activation and
// Layout for every kernel, and the Plan that its planner hands to `launch.bind`.
#pragma once
#include "vector.h"

SHARED_RECORDS
#ifdef PLAN_RECORDS
PLAN_RECORDS
#endif
