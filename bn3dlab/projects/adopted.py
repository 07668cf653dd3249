from bn3dlab.projects.project import Project as Adopted

__all__ = ["Adopted"]
