/* Choosing a check, and reporting its failure. */
#include "check.h"

extern const struct check __start_checks[], __stop_checks[];

void fail(const char *file, int line, const char *what, long got, long want)
{
	printf("%s:%d: %s is %ld, not %ld (errno: %m)\n", basename(file), line, what, got, want);
	exit(1);
}

void check_eq(const char *file, int line, const char *what, long got, long want)
{
	if (got != want)
		fail(file, line, what, got, want);
}

int main(int argc, char **argv)
{
	setlinebuf(stdout);
	for (const struct check *check = __start_checks; check < __stop_checks; check++) {
		if (argc == 2 && !strcmp(argv[1], check->name)) {
			check->run();
			return 0;
		}
	}
	puts("usage: check NAME, with one of:");
	for (const struct check *check = __start_checks; check < __stop_checks; check++)
		puts(check->name);
	return 2;
}
