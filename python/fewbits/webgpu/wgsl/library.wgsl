{#
This Jinja template is the whole library for one variant, and it includes the other files. Their
conditions can read each constant by its name.

WGSL has no generics. So the filter `renamed` replaces a word in all three letter cases, and
`real_add` becomes `single_add` or `double_add`.
#}

{% macro scope(opening, body) %}
{% set margin = " " * (body | length - body.lstrip() | length) %}
{{ margin }}{{ opening }}
{{ body.rstrip() | indent(2, first=true) }}
{{ margin }}}
{% endmacro %}

{# This repeats its body with the constant `name` set to each number below `count`. #}
{% macro unrolled(name, count) %}
{% for value in range(count) %}
{{ scope("{ const %s = %du;" % (name, value), caller()) -}}
{% endfor %}
{% endmacro %}

{# This runs its body for each `lane` of a span. #}
{% macro lanes() %}
{% if UNROLLS %}
{{ unrolled("lane", SPAN, caller=caller) -}}
{% else %}
{{ scope("for (var lane = 0u; lane < SPAN; lane++) {", caller()) -}}
{% endif %}
{% endmacro %}

struct Params {
{% for name, words in parameters.items() %}
  {{ name }}: {{ "u32" if words == 1 else "vec%du" % words }},
{% endfor %}
}

@group(0) @binding(0) var<uniform> params: Params;
{% for name in buffers %}
{% set read = "vec4u" if name == "input" and MOVES_VECTORS else "u32" %}
{% if name == "output" and WRITES_VECTORS %}
{% set written = "vec4u" %}
{% else %}
{% set written = "u32" if name == "sums" else "atomic<u32>" %}
{% endif %}
@group(0) @binding({{ loop.index }}) var<storage, read> {{ name }}: array<{{ read }}>;
@group(0) @binding({{ loop.index }}) var<storage, read_write> {{ name }}_out: array<{{ written }}>;
{% endfor %}

{# Only the shaders know these numbers. Python picks a mode by its name. #}
const NEAREST_EVEN = 0u;
const NEAREST_AWAY = 1u;
const NEAREST_UP = 2u;
const TOWARD_ZERO = 3u;
const UP = 4u;
const DOWN = 5u;
const STOCHASTIC = 6u;
const ODD = 7u;
const ROUNDING = {{ rounding | upper }};
const SCALE_ROUNDING = {{ scale_rounding | upper }};
{% for name, value in constants.items() %}
const {{ name }} = {{ value | literal }};
{% endfor %}

{% for name in ("single", "double") %}
{% include name + ".wgsl" %}

{% filter renamed("real", name) %}
{% include "ieee.wgsl" %}
{% endfilter %}

{% endfor %}
{% for name in ("output", "codes", "zero_points", "clamped") + level_buffers %}
{% filter renamed("stream", name) %}
{% include "stream.wgsl" %}
{% endfilter %}

{% endfor %}
{% filter renamed("real", precision) %}
{% for name in ("random", "element", "scaling", "tensors", "levels", "measure",
                "choose", "shortcut", "convert", "rotation", "linear") %}
{% include name + ".wgsl" %}

{% endfor %}
{% endfilter %}
