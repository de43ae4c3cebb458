"""C export: one C99 header that depends only on libm."""

import itertools
import re
import shutil
import subprocess
import tempfile
import textwrap
from pathlib import Path

import numpy as np

from td3.errors import ExportError
from td3.export.c_codegen import CodeGenerator, FunctionBody, format_constant, format_copy
from td3.export.controller import Controller
from td3.export.graph import convert_to_float32
from td3.export.guard import STATUS_CODES
from td3.export.metadata import create_metadata
from td3.export.verification import SequenceRunner
from td3.output_files import OutputType
from td3.types import Array

RUNTIME_NAME = "a C compiler"
OUTPUT_TYPE = OutputType("C export", (rb"\A/\* A control policy, exported by keras-td3\.",))

HEADER_TEMPLATE = """\
/* A control policy, exported by keras-td3. C99 and C++; link with -lm. Reentrant; no allocation.
 * Memory: {flash_bytes:,} bytes of flash for weights, at most {stack_bytes:,} of stack for arrays.
 *
 * The observation, in the environment's own units:
{observations}
 * The action:
{actions}
 */
#ifndef {name}_H_INCLUDED
#define {name}_H_INCLUDED

#include <math.h>
#include <stdint.h>

enum {{
{enumerators}
}};

/* One instance for each controlled system. All zeros start an episode. */
typedef struct {{ float values[{name}_STATE_SIZE]; }} {name}_state;

/* Names in UTF-8, and a (low, high) pair for each action and each observation that is not a pixel.
 * A feature without a range has the largest finite floats. */
{metadata}

{constants}

/* Reads the exponent bits through a volatile pointer, because -ffast-math removes isfinite(). */
static inline int {name}_is_finite(const float *value) {{
    const volatile unsigned char *bytes = (const volatile unsigned char *)value;
    uint32_t bits = 0;
    for (unsigned i = 0; i < sizeof bits; ++i) ((unsigned char *)&bits)[i] = bytes[i];
    return (bits & 0x7f800000ul) != 0x7f800000ul;
}}

/* Call this before the first step of each episode. */
static inline void {name}_reset({name}_state *state) {{
    for (int i = 0; i < {name}_STATE_SIZE; ++i) state->values[i] = 0.0f;
}}

/* Writes an action and returns {name}_OK. For NaN or infinity it returns {name}_INVALID_INPUT, and
 * outside {name}_ACCEPTED_RANGE it returns {name}_OUT_OF_RANGE. It then discards the observation
 * and writes {substitute}. */
static inline int {name}_step({name}_state *state, const float *observation, float *action) {{
{step_body}
}}
{act_function}
#endif
"""

ACT_TEMPLATE = """
/* Writes the policy's action for any finite observation, and otherwise {substitute}. */
static inline void {name}_act(const float *observation, float *action) {{
{body}
}}
"""

# Reads episodes of STEP_COUNT observations. Prints the action and the state after each step.
VERIFICATION_PROGRAM = """\
#include <stdio.h>
#include "policy.h"
int main(void) {
    float observation[NAME_OBSERVATION_SIZE], action[NAME_ACTION_SIZE];
    NAME_state state;
    for (long step = 0;; ++step) {
        if (step % STEP_COUNT == 0) NAME_reset(&state);
        for (int i = 0; i < NAME_OBSERVATION_SIZE; ++i)
            if (scanf("%f", &observation[i]) != 1) return 0;
#if HAS_ACT
        if (step % 2) NAME_act(observation, action); else
#endif
        NAME_step(&state, observation, action);
        for (int i = 0; i < NAME_ACTION_SIZE; ++i) printf("%.9g ", (double)action[i]);
        for (int i = 0; i < NAME_STATE_SIZE; ++i) printf("%.9g ", (double)state.values[i]);
    }
}
"""


def sanitize_identifier(name: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_]", "_", name)
    return name if name[:1].isalpha() else f"policy_{name}"


def sanitize_comment(text: str) -> str:
    """Replace every character that could end a C comment or continue its line."""
    return "".join(c if c.isprintable() and c not in "*?\\" else "_" for c in text)


def format_string_literal(text: str) -> str:
    """Encode `text` as UTF-8, with an octal escape for each byte that C could interpret."""
    escaped = re.sub(
        rb"[^A-Za-z0-9_ .,=\[\]-]",
        lambda match: b"\\%03o" % ord(match[0]),
        text.encode(errors="backslashreplace"),
    )
    return f'"{escaped.decode()}"'


def format_comment_list(names: list[str], ranges: list[list[float] | None], label: str) -> str:
    return "\n".join(
        f" *   {index}: {sanitize_comment(name)}"
        + (f", {label} {limits[0]:.9g} to {limits[1]:.9g}" if limits else "")
        for index, (name, limits) in enumerate(itertools.zip_longest(names, ranges))
    )


def format_metadata_arrays(controller: Controller, prefix: str) -> str:
    metadata, scaler = create_metadata(controller), controller.trained.spaces.action
    definitions = [
        f"static const char *const {prefix}_{key.upper()}_NAMES[{len(metadata[key])}] = {{\n"
        + "".join(f"    {format_string_literal(name)},\n" for name in metadata[key])
        + "};"
        for key in ("observation", "action")
    ]
    ranges = {
        "TRAINING": controller.guard.training_range,
        "ACCEPTED": controller.guard.accepted_range,
        "ACTION": np.array([scaler.low, scaler.high]),
    }
    definitions += [
        format_constant(f"{prefix}_{key}_RANGE", convert_to_float32(limits.T))
        for key, limits in ranges.items()
        if limits.size
    ]
    return "\n".join(definitions)


def format_body(body: FunctionBody, sizes: dict[str, int]) -> str:
    """Append the statements that write the outputs. Until then, no argument is modified."""
    arrays = body.output_arrays
    statements = [*body.statements, format_copy("action", 0, arrays["action"], 0, sizes["ACTION"])]
    if "next_state" in arrays:
        statements.append(format_copy("state->values", 0, arrays["next_state"], 0, sizes["STATE"]))
        statements.append(f"return (int){arrays['status']}[0];")
    return textwrap.indent("\n".join(statements), "    ")


def write_model(controller: Controller, path: Path, name: str) -> str:
    if controller.graph.get_extractor_node():
        raise ExportError(
            "format='c' does not support a policy with an extractor. Use format='onnx', 'litert' "
            "or 'savedmodel'."
        )
    prefix, metadata = sanitize_identifier(name), create_metadata(controller)
    sizes = {
        "OBSERVATION": controller.trained.spaces.spec.observation_dim,
        "ACTION": len(metadata["action"]),
        "STATE": controller.step_graph.state_dim,
    }
    enumerators = {f"{key}_SIZE": size for key, size in sizes.items()} | STATUS_CODES
    generator = CodeGenerator(prefix, sizes["OBSERVATION"])
    step_body = generator.generate_body(controller.step_graph, ["action", "next_state", "status"])
    act_function = ""
    fallback, initial = metadata["fallback_action"], metadata["initial_action"]
    if not controller.graph.state_dim:
        act_body = format_body(generator.generate_body(controller.graph, ["action"]), sizes)
        act_function = ACT_TEMPLATE.format(
            name=prefix, substitute=fallback or initial, body=act_body
        )
    header = HEADER_TEMPLATE.format(
        name=prefix,
        flash_bytes=generator.flash_bytes,
        stack_bytes=step_body.stack_bytes,
        observations=format_comment_list(
            metadata["observation"], metadata["accepted_range"], "accepted from"
        ),
        actions=format_comment_list(metadata["action"], metadata["action_range"], "from"),
        enumerators=",\n".join(f"    {prefix}_{key} = {n}" for key, n in enumerators.items()),
        metadata=format_metadata_arrays(controller, prefix),
        constants="\n".join(generator.definitions),
        substitute=f"the fallback action {fallback}, within any rate limit"
        if fallback
        else f"the last valid action or, before there is one, {initial}",
        step_body=format_body(step_body, sizes),
        act_function=act_function,
    )
    path.write_text(header, encoding="utf-8")
    return (
        f"{prefix}_step needs {generator.flash_bytes:,} bytes of flash for its weights and "
        f"{step_body.stack_bytes:,} bytes of RAM."
    )


def load_model(controller: Controller, path: Path, name: str) -> SequenceRunner | None:
    compiler = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    if not compiler:
        return None

    def run_sequences(sequences: Array) -> tuple[Array, Array]:
        step_count, episode_count, _ = sequences.shape
        source = (
            f"#define STEP_COUNT {step_count}\n"
            f"#define HAS_ACT {int(not controller.graph.state_dim)}\n"
            + VERIFICATION_PROGRAM.replace("NAME", sanitize_identifier(name))
        )
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            shutil.copy(path, directory / "policy.h")
            (directory / "main.c").write_text(source, encoding="ascii")
            run_command([compiler, "-std=c99", "-O1", "main.c", "-o", "main", "-lm"], directory)
            stdin = " ".join(map(repr, sequences.swapaxes(0, 1).ravel().tolist()))
            stdout = run_command([str(directory / "main")], directory, stdin)
        rows = np.array(stdout.split(), np.float32).reshape(episode_count, step_count, -1)
        actions, states = np.split(rows.swapaxes(0, 1), [-controller.step_graph.state_dim], axis=2)
        return actions, states

    return run_sequences


def run_command(command: list[str], directory: Path, stdin: str = "") -> str:
    """Run `command` in `directory` and return its standard output."""
    result = subprocess.run(
        command, cwd=directory, input=stdin, capture_output=True, text=True, check=False
    )
    if result.returncode:
        raise ExportError(
            f"Verifying the header failed, so nothing was written: {Path(command[0]).name} exited "
            f"with status {result.returncode}.\n{result.stderr}"
        )
    return result.stdout
