/* A libcuda.so.1 whose functions are those of mock_driver.py. */
#include <string.h>

static void *(*find)(const char *);

void mock_connect(void *(*function)(const char *)) { find = function; }

int cuDriverGetVersion(int *version) { return ((int (*)(int *))find("cuDriverGetVersion"))(version); }

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
  *function = strcmp(name, "cuGetProcAddress") ? find(name) : (void *)cuGetProcAddress_v2;
  if (status) *status = !*function;
  return 0;
}
