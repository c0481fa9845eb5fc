"""A script that compiles the grammar on its standard input to show that this ends, and prints it without any GBNF.

A long chain of references overflows llguidance's stack, which would end the engine's process too. So the stack here is
far smaller than the engine's, and the processor time is limited to the seconds in the first argument. Telling GBNF from
Lark and rewriting it can take minutes, with Python's lock held, so they are under that limit too.
"""

import json
import resource
import sys
import threading

_STACK_BYTES = 1 << 20

if __name__ == "__main__":
    import llguidance
    from llguidance.gbnf_to_lark import any_to_lark

    seconds = int(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 1))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    whole = json.load(sys.stdin)
    for grammar in whole["grammars"]:
        if "lark_grammar" in grammar:
            try:
                grammar["lark_grammar"] = any_to_lark(grammar["lark_grammar"])
            except Exception as error:  # it has no kind of its own
                sys.exit(f"it is neither Lark with a rule named start, nor GBNF: {' '.join(str(error).split())}")
    text = json.dumps(whole)
    print(text)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=llguidance.LLMatcher.validate_grammar, args=[text]).start()
