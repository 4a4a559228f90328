$header

#include "vectors.h"
#include "instructions.h"
$floats

INLINE int kernel(Frame *frame, i64 task, int first,
    $parameters) {
$dims$body
  return OK;
}

EXPORT i64 tasks(const i64 *dims) {
$dims  return $tasks;
}

EXPORT f64 operations(const i64 *dims) {
$dims  return $operations;
}

EXPORT int run(Frame *frame, const i32 *slots, i64 task, int first) {
  return kernel(frame, task, first,
    $arguments);
}
