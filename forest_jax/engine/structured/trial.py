"""A script that compiles the grammar on its standard input, only to show that this ends.

A long chain of references overflows llguidance's stack, which would end the engine's process too. So the stack here is
far smaller than the engine's, and the processor time is limited to the seconds in the first argument.
"""

import resource
import sys
import threading

_STACK_BYTES = 1 << 20

if __name__ == "__main__":
    import llguidance

    seconds = int(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=llguidance.LLMatcher.validate_grammar, args=[sys.stdin.read()]).start()
