"""The CustomResourceDefinitions of jobs and pools."""
