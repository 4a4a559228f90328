// Calls the library of `support.libraries.graph` from two threads, each with a handle of its own,
// and then gives it all that it has to refuse. It is valid C and C++.
//
// usage: caller WEIGHTS CASES OTHER_WEIGHTS
// CASES has a count of rows, those of x and of ids, and the expected y and total; again and again.

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tiny.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <pthread.h>
#endif

enum { FEATURES = 64, COLUMNS = 35, MOST = 100 };
static char **arguments;

#define REQUIRE(test) \
  if (!(test)) fprintf(stderr, "line %d: %s; %s\n", __LINE__, #test, tiny_error()), exit(1)
#define REFUSED(code, words, call) REQUIRE((call) == (code) && strstr(tiny_error(), words))

// Each array has a block of just its size, so that a sanitizer sees any access past it.
static void *read_array(FILE *file, size_t count, size_t each) {
  void *data = malloc(count * each);
  REQUIRE(fread(data, each, count, file) == count);
  return data;
}

static void compare(const float *got, FILE *file, size_t count) {
  float *expected = (float *)read_array(file, count, sizeof(float));
  for (size_t n = 0; n < count; n++) REQUIRE(fabsf(got[n] - expected[n]) <= 1e-4f);
  free(expected);
}

static void *run_cases(void *threads) {
  tiny *model = tiny_open(arguments[1], *(int *)threads);
  FILE *file = fopen(arguments[2], "rb");
  REQUIRE(model && file);
  for (int round = 0; round < 3; round++, rewind(file)) {
    for (int64_t rows; fread(&rows, sizeof rows, 1, file);) {
      float *x = (float *)read_array(file, rows * FEATURES, sizeof(float));
      int64_t *ids = (int64_t *)read_array(file, rows, sizeof(int64_t));
      float *y = (float *)malloc(rows * COLUMNS * sizeof(float));
      float *total = (float *)malloc(COLUMNS * sizeof(float));
      REQUIRE(!tiny_main(model, rows, x, ids, y, total));
      compare(y, file, rows * COLUMNS), compare(total, file, COLUMNS);
      free(x), free(ids), free(y), free(total);
    }
    REQUIRE(!tiny_reset(model));
  }
  fclose(file);
  tiny_close(model);
  return NULL;
}

static void try_bad_arguments(void) {
  static float x[FEATURES], y[COLUMNS], total[COLUMNS];
  int64_t id = 0, bad_id = 10;
  REFUSED(NULL, "null pointer", tiny_open(NULL, 1));
  REFUSED(NULL, "No such file", tiny_open("missing.weights", 1));
  REFUSED(NULL, "isn't a file of weights", tiny_open(arguments[2], 1));
  REFUSED(NULL, "another build", tiny_open(arguments[3], 1));
  REFUSED(NULL, "not -1", tiny_open(arguments[1], -1));
  tiny *model = tiny_open(arguments[1], 0);
  REQUIRE(model);
  REFUSED(tiny_BAD_ARGUMENT, "handle is a null", tiny_main(NULL, 1, x, &id, y, total));
  REFUSED(tiny_BAD_ARGUMENT, "dim s is 101, past its maximum of 100", tiny_main(model, MOST + 1, x, &id, y, total));
  REFUSED(tiny_BAD_ARGUMENT, "is -9223372036854775808, below", tiny_main(model, INT64_MIN, x, &id, y, total));
  REFUSED(tiny_BAD_ARGUMENT, "input 'ids' is a null", tiny_main(model, 1, x, NULL, y, total));
  REFUSED(tiny_BAD_ARGUMENT, "output 'y' overlaps input 'x'", tiny_main(model, 1, x, &id, x + 1, total));
  REFUSED(tiny_BAD_VALUES, "index 10 is out of range for size 10\n  at <libraries.py>", tiny_main(model, 1, x, &bad_id, y, total));
  x[0] = 1e9f;
  REFUSED(tiny_BAD_VALUES, "x is \"small\"", tiny_main(model, 1, x, &id, y, total));
  x[0] = 0;
  REQUIRE(!tiny_main(model, 1, x, &id, y, total));
  printf("%s", tiny_instructions(model));
  tiny_close(model), tiny_close(NULL);
}

int main(int count, char **given) {
  int threads[] = {2, 3};
  arguments = given;
#ifdef _WIN32
  HANDLE other = CreateThread(NULL, 0, (LPTHREAD_START_ROUTINE)(void *)run_cases, threads, 0, NULL);
  run_cases(threads + 1);
  WaitForSingleObject(other, INFINITE);
#else
  pthread_t other;
  pthread_create(&other, NULL, run_cases, threads);
  run_cases(threads + 1);
  pthread_join(other, NULL);
#endif
  try_bad_arguments();
  return count != 4;
}
