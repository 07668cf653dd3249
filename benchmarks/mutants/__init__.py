"""Right operators, and faults to plant in them that an ordinary case hides. This folder is also a workspace."""
