"""Renders scenes with OpenGL, which Mesa's llvmpipe provides where there is no GPU.

Every pass has the same viewport: the canvas, which is the image plus a quarter of it on each side.
An object's visible mask is therefore always a subset of its amodal mask.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import moderngl
import numpy as np

from runtime.errors import InputError
from training.render import shaders
from training.render.model import Array
from training.render.scene_spec import Actor, Camera, Light, Material, SceneSpec, create_view

MAX_TARGETS = 8  # one bit each in a uint8 mask
_SHADOW_SIDE = 320
_FAR_RATIO = 20_000  # far plane distance / near plane distance
_CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
_HEADLESS: dict[str, Any] = {"backend": "egl"}
_QUAD = [0, 1, 2, 0, 2, 3]

Resource = TypeVar("Resource", bound=Any)


def _to_gl_matrices(matrices: Array) -> list[bytes]:
    return [matrix.tobytes() for matrix in matrices.swapaxes(-1, -2).astype(np.float32)]


def _compute_projection(camera: Camera) -> Array:
    """Return world-to-canvas matrices, flipped in y so that rows are read from the top."""
    matrices = np.zeros_like(camera.view)
    matrices[:, 0, 0] = camera.focal_length / (0.75 * camera.width)
    matrices[:, 1, 1] = -camera.focal_length / (0.75 * camera.height)
    matrices[:, 2, 2:] = np.array([_FAR_RATIO + 1, 2 * _FAR_RATIO * camera.near]) / (1 - _FAR_RATIO)
    matrices[:, 3, 2] = -1
    return np.asarray(matrices @ camera.view)


def _compute_sun_projection(light: Light) -> Array:
    view = create_view(light.center + light.direction, light.center, np.array([0.0, 0.1, 1.0]))
    return np.asarray(np.diag([1, 1, -1 / 3, light.shadow_radius]) / light.shadow_radius @ view)


class Rasterizer:
    """Owns an OpenGL context, for use from one thread.

    Raises `InputError` if OpenGL cannot start.
    """

    def __init__(self) -> None:
        try:
            self.gl = moderngl.create_context(standalone=True, **_HEADLESS)
        except Exception as error:  # glcontext raises no more specific type
            raise InputError(
                f"OpenGL did not start ({error}): install libegl1, libgl1 and libgl1-mesa-dri"
            ) from error
        self._programs: dict[tuple[str, str], Any] = {}
        self.contact_program = self.gl.program(shaders.CONTACT_VERTEX, shaders.CONTACT)

    def get_program(self, fragment: str, **defines: bool) -> Any:
        """Return the cached program of the GLSL source `fragment`, compiled with `defines`."""
        header = "".join(f"#define {name} {int(value)}\n" for name, value in defines.items())
        if (header, fragment) not in self._programs:
            source = f"#version 330\n{header}{fragment}"
            self._programs[header, fragment] = self.gl.program(shaders.VERTEX, source)
        return self._programs[header, fragment]

    @contextmanager
    def load(self, spec: SceneSpec) -> Iterator["LoadedScene"]:
        """Upload `spec`, and release its OpenGL resources when the context exits."""
        with self.gl, ExitStack() as resources:
            yield LoadedScene(self, spec, resources)


@dataclass(frozen=True)
class _DrawCall:
    """One part of a model in one pass."""

    vertex_array: moderngl.VertexArray
    texture: moderngl.Texture | None
    uniforms: list[tuple[moderngl.Uniform, bytes]]
    matrix_uniform: moderngl.Uniform


@dataclass(frozen=True)
class _GpuActor:
    actor: Actor
    transforms: list[bytes]
    geometry: moderngl.Buffer  # positions and normals
    attributes: moderngl.Buffer  # uv and colors
    faces: list[moderngl.Buffer]
    textures: list[moderngl.Texture | None]


@dataclass(frozen=True)
class _ReadbackBuffer:
    """Collects frames in OpenGL memory, so that a shared GPU is synchronized only once."""

    buffer: moderngl.Buffer
    shape: tuple[int, int, int, int]

    def record(
        self, frame: int, framebuffer: moderngl.Framebuffer, viewport: tuple[int, int, int, int]
    ) -> None:
        offset = frame * self.buffer.size // self.shape[0]
        framebuffer.read_into(self.buffer, viewport, components=self.shape[3], write_offset=offset)

    def read_pixels(self) -> Array:
        self.buffer.read_into(pixels := np.empty(self.shape, np.uint8))
        return pixels


def _has_alpha(material: Material) -> bool:
    return material.texture is not None and material.texture.shape[-1] == 4


def _bind_uniforms(
    program: Any, **values: Array | float | bytes
) -> list[tuple[moderngl.Uniform, bytes]]:
    """Pair `values` with their uniforms, skipping those that the compiler has removed."""
    return [
        (uniform, value if isinstance(value, bytes) else np.float32(value).tobytes())
        for name, value in values.items()
        if (uniform := program.get(name, None))
    ]


class LoadedScene:
    """`spec` uploaded to `rasterizer`'s context. Closing `resources` releases it."""

    def __init__(self, rasterizer: Rasterizer, spec: SceneSpec, resources: ExitStack) -> None:
        self._rasterizer, self._gl, self._resources = rasterizer, rasterizer.gl, resources
        self._spec, self._cameras = spec, _to_gl_matrices(_compute_projection(spec.camera))
        self._canvas = (spec.camera.width * 3 // 2, spec.camera.height * 3 // 2)
        self._textures: dict[int, moderngl.Texture] = {}
        self._gpu_actors = [self._upload_actor(actor) for actor in spec.actors + spec.environment]

    def _register(self, resource: Resource) -> Resource:
        self._resources.callback(resource.release)
        return resource

    def _create_buffer(self, array: Array, dtype: type = np.float32) -> moderngl.Buffer:
        return self._register(self._gl.buffer(np.ascontiguousarray(array, dtype)))

    def _get_texture(self, pixels: Array) -> moderngl.Texture:
        if id(pixels) not in self._textures:
            height, width, channels = pixels.shape[-3:]
            texture = self._register(self._gl.texture((width, height), channels))
            if pixels.ndim == 3:
                texture.write(np.ascontiguousarray(pixels))
                texture.build_mipmaps()
                texture.filter = moderngl.LINEAR_MIPMAP_NEAREST, moderngl.LINEAR
            self._textures[id(pixels)] = texture
        return self._textures[id(pixels)]

    def _upload_actor(self, actor: Actor) -> _GpuActor:
        return _GpuActor(
            actor,
            _to_gl_matrices(actor.transforms),
            self._create_buffer(actor.model.vertices[:, :6]),
            self._create_buffer(actor.model.vertices[:, 6:]),
            [self._create_buffer(part.faces, np.int32) for part in actor.model.parts],
            [
                None if material.texture is None else self._get_texture(material.texture)
                for material in actor.materials
            ],
        )

    def _create_draw_calls(
        self, gpu_actor: _GpuActor, fragment: str, **uniforms: float
    ) -> list[_DrawCall]:
        draws = []
        for material, faces, texture in zip(
            gpu_actor.actor.materials, gpu_actor.faces, gpu_actor.textures, strict=True
        ):
            defines = {"ALPHA_TEST": _has_alpha(material), "TEXTURED": _has_alpha(material)}
            if fragment is shaders.COLOR:
                shadowed = material.is_lit or gpu_actor.actor.kind == "floor"
                defines |= {"TEXTURED": bool(texture), "LIT": material.is_lit, "SHADOWED": shadowed}
            program = self._rasterizer.get_program(fragment, **defines)
            content = []
            for buffer, sizes in (
                (gpu_actor.geometry, {"position": 3, "normal": 3}),
                (gpu_actor.attributes, {"uv": 2, "color": 3}),
            ):
                layout = [f"{n}f" if x in program else f"{n}x4" for x, n in sizes.items()]
                if names := [name for name in sizes if name in program]:
                    content.append((buffer, " ".join(layout), *names))
            vertex_array = self._register(self._gl.vertex_array(program, content, faces))
            draw_uniforms = _bind_uniforms(
                program,
                tint=material.tint.T,
                repeat=material.repeat,
                gloss=material.gloss,
                **uniforms,
            )
            bound_texture = texture if defines["TEXTURED"] else None
            draws.append(
                _DrawCall(vertex_array, bound_texture, draw_uniforms, program["model_matrix"])
            )
        return draws

    @staticmethod
    def _upload_frame(gpu_actor: _GpuActor, frame: int) -> None:
        if gpu_actor.actor.posed_vertices is not None:
            gpu_actor.geometry.write(gpu_actor.actor.posed_vertices[frame])
        for material, texture in zip(gpu_actor.actor.materials, gpu_actor.textures, strict=True):
            if texture and material.texture is not None and material.texture.ndim == 4:
                texture.write(np.ascontiguousarray(material.texture[frame]))

    @staticmethod
    def _draw(
        draw_lists: list[tuple[_GpuActor, list[_DrawCall]]], frame: int, **shared: Array | bytes
    ) -> None:
        for program in {draw.vertex_array.program for _, draws in draw_lists for draw in draws}:
            for uniform, value in _bind_uniforms(program, **shared):
                uniform.write(value)
        for gpu_actor, draws in draw_lists:
            for draw in draws:
                draw.matrix_uniform.write(gpu_actor.transforms[frame])
                for uniform, value in draw.uniforms:
                    uniform.write(value)
                if draw.texture:
                    draw.texture.use(0)
                draw.vertex_array.render()

    def _create_framebuffer(self, channels: int) -> moderngl.Framebuffer:
        colors = self._register(self._gl.renderbuffer(self._canvas, channels))
        depth = self._register(self._gl.depth_renderbuffer(self._canvas))
        return self._register(self._gl.framebuffer(colors, depth))

    def _create_readback_buffer(self, height: int, width: int, channels: int) -> _ReadbackBuffer:
        shape = len(self._cameras), height, width, channels
        return _ReadbackBuffer(self._register(self._gl.buffer(reserve=math.prod(shape))), shape)

    def _create_shadow_map(self) -> tuple[moderngl.Texture, moderngl.Framebuffer]:
        depth = self._register(self._gl.depth_texture((_SHADOW_SIDE, _SHADOW_SIDE)))
        depth.filter = moderngl.LINEAR, moderngl.LINEAR
        # moderngl cannot copy a framebuffer without a color attachment.
        unused = self._register(self._gl.renderbuffer(depth.size, 1))
        framebuffer = self._register(self._gl.framebuffer(unused, depth))
        framebuffer.color_mask = False, False, False, False
        return depth, framebuffer

    def _darken_contacts(self, frame: int, buffer: moderngl.Buffer, quads: Any) -> None:
        assert self._spec.contact_shadows is not None
        buffer.write(self._spec.contact_shadows[frame][:, _QUAD].astype(np.float32).tobytes())
        quads.program["camera"].write(self._cameras[frame])
        self._gl.enable(moderngl.BLEND)
        self._gl.blend_func = moderngl.ZERO, moderngl.SRC_COLOR
        self._gl.fbo.depth_mask = False
        quads.render()
        self._gl.fbo.depth_mask = True
        self._gl.disable(moderngl.BLEND)

    def render_images(self) -> Array:
        """Return uint8 [T, H, W, 4]: RGB, and the id of the visible actor."""
        spec, gl, light = self._spec, self._gl, self._spec.light
        height, width, count = spec.camera.height, spec.camera.width, len(spec.actors)
        eye = spec.camera.eye[len(self._cameras) // 2]
        order = np.argsort([np.linalg.norm(x.transforms[0, :3, 3] - eye) for x in spec.actors])
        color_pass = [  # nearest first, so that hidden pixels are not shaded
            (
                gpu_actor,
                self._create_draw_calls(
                    gpu_actor, shaders.COLOR, id=(index + 1) * (index < count) / 255
                ),
            )
            for index in [*order, *range(count, len(self._gpu_actors))]
            for gpu_actor in [self._gpu_actors[index]]
        ]
        for program in {draw.vertex_array.program for _, draws in color_pass for draw in draws}:
            if "shadows" in program:
                program["shadows"] = 1
        casters = [
            (x, self._create_draw_calls(x, shaders.DEPTH))
            for x in self._gpu_actors
            if x.actor.casts_shadow
        ]
        moving = [caster for caster in casters if caster[0].actor.is_moving]
        if spec.contact_shadows is not None:
            contact_buffer = self._create_buffer(spec.contact_shadows[0][:, _QUAD])
            corners = self._create_buffer(
                np.tile(_CORNERS[_QUAD], (spec.contact_shadows.shape[1], 1))
            )
            content = [(contact_buffer, "3f", "position"), (corners, "2f", "corner")]
            quads = self._register(gl.vertex_array(self._rasterizer.contact_program, content))

        gl.enable_only(moderngl.DEPTH_TEST)
        sun_camera = _to_gl_matrices(_compute_sun_projection(light))[0]
        (static_depth, static_shadows) = self._create_shadow_map()
        (depth, shadows) = self._create_shadow_map()
        static_shadows.use()
        static_shadows.clear()
        self._draw([x for x in casters if not x[0].actor.is_moving], 0, camera=sun_camera)
        framebuffer = self._create_framebuffer(4)
        viewport = (width // 4, height // 4, width, height)
        images = self._create_readback_buffer(height, width, 4)
        for frame in range(len(self._cameras)):
            for gpu_actor in self._gpu_actors:
                self._upload_frame(gpu_actor, frame)
            if moving:
                shadows.use()  # first, or the screen's scissor would clip the copy
                gl.copy_framebuffer(shadows, static_shadows)
                self._draw(moving, frame, camera=sun_camera)
            (depth if moving else static_depth).use(1)
            framebuffer.use()
            framebuffer.scissor = 0, 0, *self._canvas  # a full clear is faster than a partial one
            framebuffer.clear()
            framebuffer.scissor = viewport
            back = spec.camera.view[frame, 2, :3]
            halfway = (back + light.direction) / np.linalg.norm(back + light.direction)
            self._draw(
                color_pass,
                frame,
                camera=self._cameras[frame],
                sun_camera=sun_camera,
                toward_sun=light.direction,
                halfway=halfway,
                forward=back,
                sun=light.sun,
                sky=light.sky,
                ground=light.ground,
            )
            if spec.contact_shadows is not None:
                self._darken_contacts(frame, contact_buffer, quads)
            images.record(frame, framebuffer, viewport)
        return images.read_pixels()

    def render_amodal_masks(self, ids: list[int]) -> Array:
        """Return uint8 [T, 1.5 H, 1.5 W], whose bit k is the amodal mask of actor `ids[k]`."""
        gpu_actors = [self._gpu_actors[object_id - 1] for object_id in ids]
        draw_lists = [
            (
                gpu_actor,
                self._create_draw_calls(
                    gpu_actor, shaders.AMODAL_MASK, bit=2**k / 255, layer=0.9 - k / 10
                ),
            )
            for k, gpu_actor in enumerate(gpu_actors)
        ]
        self._gl.enable_only(moderngl.DEPTH_TEST | moderngl.BLEND)
        self._gl.blend_func = moderngl.ONE, moderngl.ONE
        canvas = self._create_framebuffer(1)
        canvas.use()
        masks = self._create_readback_buffer(*self._canvas[::-1], 1)
        for frame in range(len(self._cameras)):
            for gpu_actor in gpu_actors:
                self._upload_frame(gpu_actor, frame)
            canvas.clear()
            self._draw(draw_lists, frame, camera=self._cameras[frame])
            masks.record(frame, canvas, (0, 0, *self._canvas))
        return masks.read_pixels()[..., 0]
