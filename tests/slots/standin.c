/* A stand-in for libnvidia-ml.so.1. Every call reads the file that standin.py writes. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, MAX_DEVICES = 64 };

typedef unsigned long long u64;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct {
    char uuid[96], name[96];
    int error, mode, mig, parent, position; /* parent is -1 for a card */
    long long ecc;                          /* negative: the card has no ECC */
    u64 total, used, graphics;
    unsigned count, pids[16];
} Device;

static __thread Device devices[MAX_DEVICES];
static __thread int init_error, device_count;

static void load(void) {
    FILE *file = fopen(getenv("KORCH_STANDIN_GPUS"), "r");
    if (!file || fscanf(file, "%d %d", &init_error, &device_count) != 2) abort();
    for (Device *d = devices; d < devices + device_count; d++) {
        if (fscanf(file, " %95s %95[^|]| %d %d %d %d %d %lld %llu %llu %llu %u", d->uuid, d->name, &d->error,
                   &d->mode, &d->mig, &d->parent, &d->position, &d->ecc, &d->total, &d->used, &d->graphics,
                   &d->count) != 12) abort();
        for (unsigned i = 0; i < d->count; i++)
            if (fscanf(file, "%u", &d->pids[i]) != 1) abort();
    }
    fclose(file);
}

/* A handle is a device's place in the file, plus one. Cards come before MIG instances. */
#define DEVICE(handle) load(); Device *d = &devices[(handle) - 1]; if (d->error) return d->error

int nvmlInitWithFlags(unsigned flags) { load(); return init_error; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "stand-in"); return OK; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    load();
    *count = 0;
    for (int i = 0; i < device_count; i++) *count += devices[i].parent < 0;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *handle) { DEVICE(index + 1); *handle = index + 1; return OK; }
int nvmlDeviceGetUUID(intptr_t h, char *text, unsigned size) { DEVICE(h); snprintf(text, size, "%s", d->uuid); return OK; }
int nvmlDeviceGetName(intptr_t h, char *text, unsigned size) { DEVICE(h); snprintf(text, size, "%s", d->name); return OK; }
int nvmlDeviceGetMaxMigDeviceCount(intptr_t h, unsigned *count) { DEVICE(h); *count = 7; return OK; }
int nvmlDeviceGetGpuInstanceId(intptr_t h, unsigned *id) { DEVICE(h); *id = d->position + 1; return OK; }
int nvmlDeviceGetComputeInstanceId(intptr_t h, unsigned *id) { DEVICE(h); *id = 0; return OK; }

/* A negative mode is an error. Under MIG, nvml.h asks for the instance's handle. */
int nvmlDeviceGetComputeMode(intptr_t h, int *mode) {
    DEVICE(h);
    *mode = d->mode;
    return d->mig ? NOT_SUPPORTED : d->mode < 0 ? -d->mode : OK;
}

int nvmlDeviceGetMemoryInfo(intptr_t h, u64 *memory) {
    DEVICE(h);
    memory[0] = d->total, memory[1] = d->total - d->used, memory[2] = d->used;
    return OK;
}

int nvmlDeviceGetUtilizationRates(intptr_t h, unsigned *rates) {
    DEVICE(h);
    rates[0] = rates[1] = d->count ? 90 : 0;
    return d->mig || d->parent >= 0 ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetTotalEccErrors(intptr_t h, unsigned type, unsigned counter, u64 *count) {
    DEVICE(h);
    *count = d->ecc;
    return d->parent >= 0 ? INVALID : d->ecc < 0 ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetMigMode(intptr_t h, unsigned *current, unsigned *pending) {
    DEVICE(h);
    *current = *pending = 1;
    return d->mig ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMigDeviceHandleByIndex(intptr_t h, unsigned position, intptr_t *handle) {
    DEVICE(h);
    for (int i = 0; i < device_count; i++)
        if (devices[i].parent == h - 1 && devices[i].position == position) { *handle = i + 1; return OK; }
    return NOT_FOUND;
}

static int list(const unsigned *pids, unsigned found, u64 memory, unsigned *count, Process *processes) {
    unsigned room = *count;
    *count = found;
    if (found > room) return TOO_SMALL;
    for (unsigned i = 0; i < found; i++) processes[i] = (Process){pids[i], memory, 0, 0};
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t h, unsigned *count, Process *processes) {
    DEVICE(h);
    return list(d->pids, d->count, ~0ULL, count, processes);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(intptr_t h, unsigned *count, Process *processes) {
    DEVICE(h);
    return list((unsigned[]){1}, d->graphics > 0, d->graphics, count, processes);
}

/* The MPS query is missing on purpose, as it is in old drivers. */
