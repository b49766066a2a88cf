"""The sites that a file lists, and which of them are atoms."""

import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ase.data import atomic_numbers
from scipy.spatial import KDTree

WATER = re.compile(r"HOH|H2O|DOD|WAT|SOL$|ICE|TIP|TP\d|T\dP|T4E|HO\d|OPC|SPC|SWM")
VIRTUAL = re.compile(r"MW?\d*|(EP|LP).*|M(C|NZ|TRP).*|DUM?|DUMMY")  # no element starts like these
VIRTUAL_IN_WATER = re.compile(r"O[MD]|OL\d|[DS]W|L\d")  # elsewhere, OM and OD are oxygens
DRUDE_REACH = 0.5  # in Angstrom: a Drude particle stays within about 0.25 of its atom, and no bond is this short


class Site(NamedTuple):
    name: str
    position: list[float]
    residue: str = ""
    residue_id: str = ""  # tells one residue from the next
    stated: str = ""  # the element that the file gives, capitalized
    location: str = ""  # the letter of an alternate location
    hetero: bool = False  # a PDB file's HETATM record
    flush_left: bool = False  # the name starts where a PDB file starts those of two-letter elements


def one_location(sites: list[Site]) -> list[Site]:
    """Keep each residue's first alternate location. Sites without a letter all stay, whatever their names."""
    first: dict[str, Site] = {}
    letters = defaultdict(set)
    for site in sites:
        if site.location:
            first.setdefault(site.residue_id, site)
            letters[site.residue_id, site.name].add(site.location)

    def is_kept(site: Site) -> bool:
        chosen, own = first[site.residue_id], letters[site.residue_id, site.name]
        if chosen.location in own or len(own) == 1 or site.residue != chosen.residue:
            return site.location == chosen.location
        return site.location == min(own)  # a second group of the residue, with letters of its own

    return [site for site in sites if not site.location or is_kept(site)]


def named_as_virtual(residue: list[Site]) -> Iterator[bool]:
    """Whether each site is virtual, by its name. Outside water, an element that the file gives is believed."""
    names = [site.name.upper() for site in residue]
    has_carbon = any(name.startswith("C") for name in names)  # OPC and SPC are also the names of lipids
    is_water = WATER.match(residue[0].residue.upper()) is not None and not has_carbon
    has_both_hydrogens = sum(name.startswith("H") for name in names) >= 2
    is_amino_acid = "N" in names and "CA" in names
    for site, name in zip(residue, names, strict=True):
        is_extra_in_water = is_water and (VIRTUAL.fullmatch(name) or VIRTUAL_IN_WATER.fullmatch(name))
        if site.stated in ("Ep", "Lp") or is_extra_in_water:
            yield True
        elif atomic_numbers.get(site.stated) or site.stated == "D":
            yield False
        elif name in ("MN1", "MN2"):  # the masses that GROMACS gives an amine, or the manganese of a cluster
            yield is_amino_acid
        elif name.startswith("D") and is_water:  # a Drude particle, or the deuterium of heavy water
            yield has_both_hydrogens
        else:
            yield VIRTUAL.fullmatch(name) is not None


def drude_particles(sites: list[Site]) -> set[int]:
    """Their names start with D, as deuterium's do, but they sit almost on top of a heavy atom."""
    suspects = [index for index, site in enumerate(sites) if site.name.startswith("D")]
    heavy = [site.position for site in sites if not site.name.startswith(("D", "H"))]
    if not suspects or not heavy:
        return set()
    distances, _ = KDTree(heavy).query([sites[index].position for index in suspects])
    return set(itertools.compress(suspects, distances < DRUDE_REACH))


def warn_of_virtual(names: list[str]) -> None:
    if distinct := sorted(set(names)):
        listed = ", ".join(distinct[:5]) + (", ..." if len(distinct) > 5 else "")
        warnings.warn(f"left out {len(names):,} virtual sites or Drude particles ({listed})", stacklevel=1)


def without_virtual_sites(sites: list[Site]) -> list[Site]:
    residues = itertools.groupby(sites, lambda site: (site.residue_id, site.residue))
    named = (is_virtual for _, residue in residues for is_virtual in named_as_virtual(list(residue)))
    virtual = {index for index, is_virtual in enumerate(named) if is_virtual} | drude_particles(sites)
    if len(virtual) == len(sites):
        raise ValueError("it holds no atoms")
    warn_of_virtual([sites[index].name for index in virtual])
    return [site for index, site in enumerate(sites) if index not in virtual]
