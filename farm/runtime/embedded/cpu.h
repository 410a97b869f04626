// What cpu.c tells of this CPU.
#ifndef FARM_CPU_H_
#define FARM_CPU_H_

#include "plan.h"

// How well the code suits this device, or -1 if its CPU can't run it. Code for a driver may only be
// asked about while that driver is held.
int merit_of(const Code* code);

// Fails with the features that this CPU lacks for the library's plainest code.
FarmStatus refuse_cpu(void);

#endif  // FARM_CPU_H_
