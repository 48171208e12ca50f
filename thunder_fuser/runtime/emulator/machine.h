// What a kernel may ask of machine.cpp.
#pragma once

struct EmulatorIndex { unsigned x; };

extern "C" {
extern EmulatorIndex emulator_thread_index, emulator_block_index, emulator_grid_size;

[[noreturn]] void emulator_fail(const char* format, ...);

void emulator_read(void* value, const void* global, int bytes);
void emulator_write(void* global, const void* value, int bytes);

char* emulator_shared_memory();
void emulator_copy_async(void* shared, const void* global, int bytes);
void emulator_commit_copies();
void emulator_wait_for_copies(int pending);

unsigned emulator_clock();
void emulator_sync_block(const char* file, int line);
unsigned emulator_shuffle(unsigned word, int lane, const char* file, int line);
void emulator_cluster_arrive();
void emulator_cluster_wait(const char* file, int line);
void emulator_open_mailbox(unsigned* mailbox);
void emulator_send_to_peer(int rank, unsigned* mailbox, unsigned* slot, unsigned word);
void emulator_wait_for_mail(unsigned* mailbox, int bytes, const char* file, int line);
}
