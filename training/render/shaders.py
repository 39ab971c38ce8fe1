"""GLSL sources. Pixels are shaded in sRGB, so the square root of the light is applied."""

VERTEX = """
#version 330
uniform mat4 camera, sun_camera, model_matrix;
uniform float repeat;
in vec3 position, normal, color;
in vec2 uv;
invariant gl_Position;  // every pass must cover exactly the same pixels
out vec3 v_normal, v_color, v_sun;
out vec2 v_uv;

void main() {
    vec4 world = model_matrix * vec4(position, 1);
    gl_Position = camera * world;
    v_normal = normalize(mat3(model_matrix) * normal);
    v_sun = (sun_camera * world).xyz * 0.5 + 0.5;
    v_color = color;
    v_uv = uv * repeat;
}
"""

_SURFACE = """
uniform sampler2D albedo_map;
in vec2 v_uv;
out vec4 result;

vec3 sample_surface() {
#if TEXTURED
    vec4 texel = texture(albedo_map, v_uv);
#if ALPHA_TEST
    if (texel.a < 0.5) discard;
#endif
    return texel.rgb;
#else
    return vec3(1);
#endif
}
"""

COLOR = (
    _SURFACE
    + """
uniform sampler2DShadow shadows;
uniform mat3 tint;
uniform vec3 toward_sun, halfway, forward, sun, sky, ground;
uniform float id, gloss;
in vec3 v_normal, v_color, v_sun;

void main() {
    vec3 albedo = tint * (sample_surface() * v_color);
#if SHADOWED
    vec2 center_distance = abs(v_sun.xy - 0.5);
    float sun_visibility = texture(shadows, vec3(v_sun.xy, min(v_sun.z, 1.0) - 0.003));
    float edge_fade = clamp(max(center_distance.x, center_distance.y) * 20.0 - 9.0, 0.0, 1.0);
    sun_visibility = max(sun_visibility, edge_fade);
#else
    float sun_visibility = 1.0;
#endif
#if LIT
    vec3 n = normalize(gl_FrontFacing ? -v_normal : v_normal);  // the image is drawn flipped
    float direct = max(dot(n, toward_sun), 0.0) * sun_visibility;
    float facing = abs(dot(n, forward));
    vec3 ambient = mix(ground, sky, n.y * 0.5 + 0.5) * (0.65 + 0.5 * facing);
    float specular = max(dot(n, halfway), 0.0);
    specular = specular / (40.0 - 39.0 * specular);
    float grazing = (1.0 - facing) * (1.0 - facing);
    vec3 reflected = gloss * (sun * specular * direct + 0.12 * ambient * grazing * grazing);
    result = vec4(sqrt(albedo * albedo * (ambient + sun * direct) + reflected), id);
#else
    result = vec4(albedo * mix(sqrt(sky / (sky + sun)), vec3(1), sun_visibility), id);
#endif
}
"""
)

# Each target adds its bit at its own depth, so that it passes the depth test only once per pixel.
AMODAL_MASK = (
    _SURFACE
    + """
uniform float bit, layer;

void main() {
    sample_surface();
    result = vec4(bit);
    gl_FragDepth = layer;
}
"""
)

DEPTH = _SURFACE + "void main() { sample_surface(); result = vec4(0); }"

CONTACT_VERTEX = """
#version 330
uniform mat4 camera;
in vec3 position;
in vec2 corner;
out vec2 v_corner;

void main() {
    gl_Position = camera * vec4(position, 1);
    v_corner = corner;
}
"""

# Multiplies the framebuffer. An alpha of 1 leaves the ids unchanged.
CONTACT = """
#version 330
in vec2 v_corner;
out vec4 result;

void main() {
    vec2 inside = smoothstep(0.0, 0.75, 1.0 - abs(v_corner));
    result = vec4(vec3(1.0 - 0.4 * inside.x * inside.y), 1);
}
"""
