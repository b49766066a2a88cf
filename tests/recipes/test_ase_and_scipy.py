import numpy as np
import pytest
from ase.build import bulk, fcc111
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.lj import LennardJones
from ase.cluster import Icosahedron
from ase.filters import UnitCellFilter
from ase.optimize import BFGS

from tests.recipes.page import recipe


@pytest.fixture(scope="module")
def page():
    """Running the section also checks its own comparison with the lists of ASE and vesin."""
    return recipe("ASE and vesin")


def with_both_calculators(page, atoms):
    atoms.rattle(0.05)
    ours, theirs = atoms.copy(), atoms.copy()
    ours.calc = page.TorchCalculator(page.lennard_jones, 8.5)
    theirs.calc = LennardJones(epsilon=0.0104, sigma=3.4, rc=8.5)
    return ours, theirs


def sheared_crystal():
    atoms = bulk("Ar", "fcc", a=5.3) * (2, 1, 1)
    atoms.set_cell(atoms.cell @ [[1.03, 0.02, 0], [0, 0.98, -0.03], [0.01, 0, 1]], scale_atoms=True)
    return atoms


@pytest.mark.parametrize("atoms", [sheared_crystal(), fcc111("Ar", (2, 2, 2), a=5.3, vacuum=1)], ids=["bulk", "slab"])
def test_energy_forces_and_stress(page, atoms):
    ours, theirs = with_both_calculators(page, atoms)
    assert ours.get_potential_energy() == pytest.approx(theirs.get_potential_energy(), rel=1e-12)
    np.testing.assert_allclose(ours.get_forces(), theirs.get_forces(), rtol=1e-9)
    np.testing.assert_allclose(ours.get_stress(), theirs.get_stress(), rtol=1e-9)


def test_a_cluster_has_forces_and_no_stress(page):
    ours, theirs = with_both_calculators(page, Icosahedron("Ar", 2, latticeconstant=5.3))
    np.testing.assert_allclose(ours.get_forces(), theirs.get_forces(), rtol=1e-9)
    with pytest.raises(PropertyNotImplementedError):
        ours.get_stress()


def test_a_cell_relaxes_as_with_their_calculator(page):
    ours, theirs = with_both_calculators(page, sheared_crystal())
    for atoms in (ours, theirs):
        assert BFGS(UnitCellFilter(atoms), logfile=None).run(fmax=1e-4, steps=100)
    assert np.abs(ours.cell - sheared_crystal().cell).max() > 0.05
    np.testing.assert_allclose(ours.cell, theirs.cell, atol=1e-7)
    np.testing.assert_allclose(ours.positions, theirs.positions, atol=1e-7)


def test_the_scipy_section_passes_its_own_checks():
    recipe("scipy")
