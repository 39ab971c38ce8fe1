// A fake libcuda. Each stream is a thread, so a missing synchronization is a real data race.
#pragma once

extern "C" {

// A graph handle, executable or not, is a pointer to a StubGraph.
struct StubGraph {
  void (*run)(void*);
  void* argument;
};

void* stubCreateStream();
void stubDestroyStream(void* stream);
// Delays each operation by a random time up to `microseconds`. If negative, calls are synchronous.
void stubSetDelay(int microseconds);
// After `launches` more graph launches, every call fails, as after a real fault. A negative value
// disables this.
void stubFaultAfter(int launches);
// Returns the number of events and executable graphs that have not been destroyed.
int stubLiveObjects();
void stubSetMemory(int bytes);
// Sets a function that is called when a copy is enqueued. Null disables it.
void stubSetCopyHook(void (*hook)(void* target_address, void* source_address, void* stream));

int cuEventCreate(void** event, unsigned flags);
int cuEventDestroy_v2(void* event);
}
