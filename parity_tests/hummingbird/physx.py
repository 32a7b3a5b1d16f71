"""A level and a bird in PhysX, Unity's physics engine. Importing this module needs the `physx` extra."""

import warnings

import numpy as np
from scipy.spatial.transform import Rotation

from .reference import FRICTION, RAY_LENGTH, SPHERES, TICK_SECONDS, TICKS_PER_DECISION, UP, RayHit

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about Vulkan, which only sapien's renderer needs
    import sapien
    from sapien import physx

# PhysX's default length and speed scales. With sapien's, which are ten times smaller, a contact that is
# detected more than 4 mm ahead stops the bird without friction.
ENGINE = physx.PhysxEngine(tolerance_length=1, tolerance_speed=10)
VERTICAL_QUATERNION = (np.sqrt(0.5), 0, 0, np.sqrt(0.5))  # PhysX's capsules lie along x


class Scene:
    """The ground and the obstacles of a reference `level`, or empty space for None."""

    def __init__(self, level=None, friction=FRICTION):
        physx.set_scene_config(gravity=np.zeros(3), enable_tgs=False)  # Unity's default solver is PGS
        physx.set_body_config(sleep_threshold=0)
        self.system = physx.PhysxCpuSystem()
        self.system.timestep = TICK_SECONDS
        self.scene = sapien.Scene([self.system])
        self.material = physx.PhysxMaterial(friction, friction, 0)
        if level is None:
            return
        vertices, indices = np.unique(level.triangles.reshape(-1, 3), axis=0, return_inverse=True)
        mesh = physx.PhysxCollisionShapeTriangleMesh(
            vertices, indices.reshape(-1, 3), (1, 1, 1), self.material
        )
        self._add_entity("ground", physx.PhysxRigidStaticComponent().attach(mesh), sapien.Pose())
        for base, length, radius in level.obstacles:
            if length:
                name, shape = "capsule", physx.PhysxCollisionShapeCapsule(radius, length / 2, self.material)
            else:
                name, shape = "sphere", physx.PhysxCollisionShapeSphere(radius, self.material)
            pose = sapien.Pose(base + length / 2 * UP, VERTICAL_QUATERNION)
            self._add_entity(name, physx.PhysxRigidStaticComponent().attach(shape), pose)

    def cast_ray(self, origin, direction):
        hit = self.system.raycast(origin, direction, RAY_LENGTH)
        return RayHit(hit.component.entity.name, hit.distance) if hit else RayHit("nothing", RAY_LENGTH)

    def simulate_flight(self, state, forces):
        """Fly a bird that does not turn from `state`, with one of `forces` for each decision.

        Returns its position after each decision, and the names of the solids that it touched.
        """
        body = physx.PhysxRigidDynamicComponent()
        for center, radius in SPHERES.values():
            shape = physx.PhysxCollisionShapeSphere(radius, self.material)
            shape.local_pose = sapien.Pose(center)
            body.attach(shape)
        body.mass, body.linear_damping, body.cmass_local_pose = 1, 2, sapien.Pose()
        # Locking the axes is not enough: the solver still lets friction roll the body within a step.
        body.inertia = (1e9,) * 3
        quaternion = Rotation.from_matrix(state.rotation).as_quat(scalar_first=True)
        bird = self._add_entity("bird", body, sapien.Pose(state.position, quaternion))
        body.linear_velocity = state.velocity

        positions, touched = [], set()
        for force in forces:
            for _ in range(TICKS_PER_DECISION):
                body.add_force_torque(2 * force, (0, 0, 0))
                self.system.step()
            positions.append(bird.pose.p)
            for contact in self.system.get_contacts():
                if any(point.impulse.any() for point in contact.points):
                    touched |= {component.entity.name for component in contact.bodies} - {"bird"}
        self.scene.remove_entity(bird)
        return np.array(positions), touched

    def _add_entity(self, name, component, pose):
        entity = sapien.Entity()
        entity.name, entity.pose = name, pose
        self.scene.add_entity(entity.add_component(component))
        return entity
