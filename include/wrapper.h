/* Slurm's own headers come from the system: a plugin loads only into the release it was built for. */
#include <stdint.h>
#include <slurm/spank.h>
